"""The expert layer below its ops: its epilogues, its routing, and moving its rows."""

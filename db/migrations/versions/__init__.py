"""One module for each revision in `schema.REVISIONS`."""

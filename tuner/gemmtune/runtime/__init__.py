"""What runs in the user's process: the ops, their autograd, and the table of winners."""

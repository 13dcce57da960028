"""`gemmtune.autotune`: a user's kernel in the job."""

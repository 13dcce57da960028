"""Validation as a job: running its workloads, and finding the winner behind a failure."""

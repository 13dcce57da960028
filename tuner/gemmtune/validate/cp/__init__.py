"""FlexAttention over packed documents, under context parallelism."""

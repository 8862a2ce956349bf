"""One quota for many processes: the counts are in a store, and the queue stays in each."""

"""What `batch` and `decide` share: reading files of records, and writing an output that can be resumed."""

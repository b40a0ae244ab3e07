"""Gets shards from the Hub: by resumable downloads, or by byte ranges that a disk cache keeps."""

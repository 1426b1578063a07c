"""Local and remote files, outputs, the cache, the Hub and jobs that can be resumed."""

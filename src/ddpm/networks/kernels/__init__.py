"""Fast implementations of single operations. Each is tested against its plain definition."""

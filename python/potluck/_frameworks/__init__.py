"""What training frameworks need from a loader. Each is imported only once it calls."""

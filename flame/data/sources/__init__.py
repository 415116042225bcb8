"""Where bytes come from: local files, HTTP, the hub, object stores and pipes."""

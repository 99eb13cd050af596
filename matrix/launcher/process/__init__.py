"""Starting one attempt's processes, watching them, and making sure that they end."""

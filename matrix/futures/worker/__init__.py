"""The process that makes an executor's calls."""

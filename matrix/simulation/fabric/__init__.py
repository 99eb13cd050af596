"""The production node, driven by a virtual network, disk and launcher."""

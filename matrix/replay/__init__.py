"""An application model as real load: computing, traffic between ranks, and file I/O."""

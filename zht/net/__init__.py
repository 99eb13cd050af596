"""Messages between processes: encoding, sockets, requests with resends, and ordered links."""

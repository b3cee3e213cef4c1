"""The sidecar proxy. It drives the search plan over HTTP, and streams all other traffic through."""

"""A mixed load through the proxy on a two-node cluster, while nodes are killed and the config is reloaded."""

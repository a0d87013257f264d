"""Attribution: tables of rules that carry relevance from an output back to the inputs."""

"""One file for each op: its public function, its checks, its XLA form and its native calls."""

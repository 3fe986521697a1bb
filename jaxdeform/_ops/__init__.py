"""An op a file: its public function, its checks, its plain form and its native calls."""

"""The tests. `support.cases` lists each op once, and most tests run on every op in that list."""

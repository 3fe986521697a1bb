"""The tests. `cases` lists each op once, and the shared tests run on all of them."""

"""The few tests that call or patch private parts themselves. A refactoring may have to change them."""

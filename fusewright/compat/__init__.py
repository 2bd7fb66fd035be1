"""Other libraries' signatures, over the DSL."""

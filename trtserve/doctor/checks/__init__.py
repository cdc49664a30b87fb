"""The checks of `doctor --self-test`. `suite` lists them."""

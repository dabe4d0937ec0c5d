"""A transformer's operators. They are all in `ops`, and `model` trains with them."""

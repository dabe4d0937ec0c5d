"""Dynamic dispatch: values of an interface's type, which become tagged unions and branches on their tags."""

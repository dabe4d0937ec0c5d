"""Name resolution and type checking, which build the IR as they go."""

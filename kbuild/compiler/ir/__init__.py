"""The IR: structured SSA over scalars and aggregates, with one builder and one evaluator."""

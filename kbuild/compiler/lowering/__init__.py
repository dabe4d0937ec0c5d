"""The passes as `pipeline.py` lists them: each takes a `Program` one step towards a printer."""

"""The Python half of kbuild's runtime. A copy ships in every wheel, so it imports nothing from kbuild.

The extension does what each call needs. It calls back for what is rare, into `bridge`, `driver`, `faults` and
`errors`.
"""

from .modules import borrow_cpu_code, fill_module, open_module

__all__ = ["borrow_cpu_code", "fill_module", "open_module"]

"""Portable implementations of fused and vendor operators, which exist only for some devices and dtypes."""

from whynan.kernels.plain_forms.form import NoPlainForm
from whynan.kernels.plain_forms.table import plain_form_of

__all__ = ["NoPlainForm", "plain_form_of"]

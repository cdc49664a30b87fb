"""An engine, or a model with a precision plan, in the forms that other tools take."""

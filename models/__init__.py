"""The shipped models and their recipes. Data only; `lmc_interp.load` reads it."""

"""Options, sampling parameters, messages, results and errors: plain data, without torch."""

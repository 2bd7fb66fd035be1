"""The device code of the attention skeleton. Only emitted modules import it."""

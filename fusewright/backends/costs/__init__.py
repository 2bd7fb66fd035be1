"""Cost models that several backends share."""

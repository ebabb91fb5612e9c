"""An optimizer's arguments, checked before anything changes."""

"""Code that several stages share. No stage module imports another."""

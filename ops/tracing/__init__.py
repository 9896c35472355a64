"""Walk and run jaxprs, and reach the private parts of JAX. All else in `ops/` builds on this."""

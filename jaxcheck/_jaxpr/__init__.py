"""Reading and replaying jaxprs: the only part of jaxcheck that knows JAX's internals."""

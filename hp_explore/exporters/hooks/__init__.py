"""A plan as hooks on an unmodified model, which is how other libraries shard one."""

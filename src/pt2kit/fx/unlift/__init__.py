"""``module()`` of a loaded program: what torch's gives, without its example values or dynamo."""

"""One model on several hosts: the first serves, and the others repeat its calls on their own devices."""

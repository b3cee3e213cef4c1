"""`esfusion verify`: checks the `compat` profile against the cluster's own fusion."""

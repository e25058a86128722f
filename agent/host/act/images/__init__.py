"""The images of k0s's system pods: a controller lists them, and every Node gets them."""

"""The images of k0s's system pods. A controller lists them, and every Node pulls them."""

"""Makes the parts of Paddle and its libraries that drive an optimizer work with ours."""

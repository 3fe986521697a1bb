// Bilinear sampling of images [B, Y, X, C] as anyone would first write it: a thread for each point,
// float32 only, and zeros outside. `t` is the thread's index in the grid.

struct Corners {
  int64_t at[4];
  bool inside[4];
  float fy, fx;
};

__device__ Corners Locate(const float* points, int per_image, int height, int width, int channels) {
  const float y = points[2 * int64_t{t}], x = points[2 * int64_t{t} + 1];
  const int top = floorf(y), left = floorf(x), image = t / per_image;
  Corners corners;
  corners.fy = y - floorf(y);
  corners.fx = x - floorf(x);
  for (int c = 0; c < 4; ++c) {
    const int row = top + c / 2, column = left + c % 2;
    corners.inside[c] = row >= 0 && row < height && column >= 0 && column < width;
    corners.at[c] = ((int64_t{image} * height + row) * width + column) * channels;
  }
  return corners;
}

__device__ float Weight(float fraction, int side) { return side ? fraction : 1 - fraction; }

KERNEL forward(float* result, const float* images, const float* points, int count, int per_image,
               int height, int width, int channels) {
  if (t >= count) return;
  const Corners corners = Locate(points, per_image, height, width, channels);
  for (int channel = 0; channel < channels; ++channel) {
    float sum = 0;
    for (int c = 0; c < 4; ++c) {
      const float weight = Weight(corners.fy, c / 2) * Weight(corners.fx, c % 2);
      if (corners.inside[c]) sum += weight * images[corners.at[c] + channel];
    }
    result[int64_t{t} * channels + channel] = sum;
  }
}

// `gradients` has the points' gradient, followed by the images', which starts as zeros.
KERNEL backward(float* gradients, const float* cotangents, const float* images, const float* points,
                int count, int per_image, int height, int width, int channels) {
  if (t >= count) return;
  const Corners corners = Locate(points, per_image, height, width, channels);
  float* const of_images = gradients + 2 * int64_t{count};
  float of_y = 0, of_x = 0;
  for (int channel = 0; channel < channels; ++channel) {
    const float cotangent = cotangents[int64_t{t} * channels + channel];
    for (int c = 0; c < 4; ++c) {
      if (!corners.inside[c]) continue;
      const float wy = Weight(corners.fy, c / 2), wx = Weight(corners.fx, c % 2);
      atomicAdd(of_images + corners.at[c] + channel, wy * wx * cotangent);
      const float product = images[corners.at[c] + channel] * cotangent;
      of_y += (c / 2 ? wx : -wx) * product;
      of_x += (c % 2 ? wy : -wy) * product;
    }
  }
  gradients[2 * int64_t{t}] = of_y;
  gradients[2 * int64_t{t} + 1] = of_x;
}

class Ingle < Formula
  desc "Language-model inference engine and server for Hugging Face and MLX checkpoints"
  license "Apache-2.0"
  # There is no release yet, so this builds the tap that holds it.
  head "file://#{File.expand_path("..", __dir__)}", using: :git, branch: "main"

  depends_on "cmake" => :build
  depends_on "ninja" => :build
  depends_on "pkgconf" => :build
  depends_on "curl"
  depends_on "ffmpeg"
  depends_on "jpeg-turbo"
  depends_on "json-c"
  depends_on "libedit"
  depends_on "libevent"
  depends_on "libpng"
  depends_on "libsndfile"
  depends_on "libsoxr"
  depends_on "mpg123"
  depends_on "openssl@3"
  depends_on "pcre2"
  depends_on "sqlite"
  depends_on "utf8proc"
  depends_on "webp"

  def install
    # Otherwise Homebrew's compiler drops -march. ingle chooses among its kernels as it starts.
    ENV.runtime_cpu_detection
    system "cmake", "-S", ".", "-B", "build", "-G", "Ninja", "-DINGLE_CUDA=OFF", *std_cmake_args
    system "cmake", "--build", "build"
    system "cmake", "--install", "build"
  end

  test do
    report = shell_output("#{bin}/ingle bench --model shape:qwen3-0.6b --device cpu " \
                          "--prompt-tokens 8 --decode-tokens 2 --json")
    assert_match "cpu", JSON.parse(report)["device"]
  end
end

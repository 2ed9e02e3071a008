// The microphone, as a WAV file: unlike what browsers record, any server can read that.

const RATE = 16000;
const MOST_MS = 10 * 60 * 1000;

export const canRecord = () => Boolean(navigator.mediaDevices?.getUserMedia && window.MediaRecorder);

async function asWav(recorded) {
  const sound = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await recorded.arrayBuffer());
  const channels = Array.from({ length: sound.numberOfChannels }, (_, at) => sound.getChannelData(at));
  const samples = Int16Array.from(channels[0], (_, at) => {
    const mean = channels.reduce((sum, channel) => sum + channel[at], 0) / channels.length;
    return Math.round(32767 * Math.max(-1, Math.min(1, mean)));
  });
  const words = (...values) => Uint32Array.from(values);
  const format = [words(16), Uint16Array.of(1, 1), words(RATE, 2 * RATE), Uint16Array.of(2, 16)];
  const parts = ["RIFF", words(36 + samples.byteLength), "WAVEfmt ", ...format, "data", words(samples.byteLength), samples];
  return new Blob(parts, { type: "audio/wav" });
}

/** Records until the signal aborts, or for ten minutes. Resolves to null if there is no sound. */
export async function record(signal) {
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const pieces = [];
  let timer;
  try {
    if (signal.aborted) return null;
    const recorder = new MediaRecorder(stream);
    recorder.ondataavailable = ({ data }) => pieces.push(data);
    const stop = () => recorder.state === "inactive" || recorder.stop();
    signal.addEventListener("abort", stop);
    timer = setTimeout(stop, MOST_MS);
    await new Promise((onstop) => Object.assign(recorder, { onstop }).start(250));
  } finally {
    clearTimeout(timer);
    for (const track of stream.getTracks()) track.stop();
  }
  return asWav(new Blob(pieces)).catch(() => null); // one of a few milliseconds has no frame
}

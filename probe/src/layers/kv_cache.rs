use tch::Tensor;

/// The keys and values of the rows seen so far, as heads x rows x channels.
#[derive(Default)]
pub struct KvCache {
    buffers: Option<[Tensor; 2]>,
    rows: i64,
}

impl KvCache {
    /// Shares the buffers. The rows so far never change, so one of the two may go on while the other waits.
    pub fn snapshot(&self) -> Self {
        let buffers = self.buffers.as_ref().map(|buffers| buffers.each_ref().map(Tensor::shallow_clone));
        Self { buffers, rows: self.rows }
    }

    /// Adds rows and returns all keys and values. The buffers double, so that a decode step copies only its own row.
    pub fn append(&mut self, keys: &Tensor, values: &Tensor) -> [Tensor; 2] {
        let (past, added) = (self.rows, keys.size()[1]);
        self.rows += added;
        let buffers = match self.buffers.take() {
            None => [keys.contiguous(), values.contiguous()],
            Some(buffers) => {
                let buffers = buffers.map(|buffer| match buffer.size()[1] {
                    room if room < self.rows => buffer.constant_pad_nd([0, 0, 0, self.rows]),
                    _ => buffer,
                });
                buffers[0].narrow(1, past, added).copy_(keys);
                buffers[1].narrow(1, past, added).copy_(values);
                buffers
            }
        };
        self.buffers.insert(buffers).each_ref().map(|buffer| buffer.narrow(1, 0, self.rows))
    }
}

// E2B's JavaScript SDK against the gateway that the environment names. It prints the name of each step that passed.
import assert from 'node:assert/strict'
import { CommandExitError, FileNotFoundError, Sandbox, TimeoutError } from '@e2b/code-interpreter'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) assert.equal(new URL(process.env[name]).hostname, '127.0.0.1')

const mark = { tour: `é &=%20 ${process.pid}` }
const box = await Sandbox.create({ envs: { WHO: 'js' }, metadata: mark })
const steps = {
  async code() {
    const run = await box.runCode("import os, pandas as pd\nprint(os.environ['WHO'], '\\u2028é' * 40000)\npd.DataFrame({'a': [1.5, None]})")
    assert.equal(run.logs.stdout.join(''), `js ${'\u2028é'.repeat(40000)}\n`)
    assert.deepEqual(run.results[0].data, { a: [1.5, null] })
    const { chart, png } = (await box.runCode("import matplotlib.pyplot as plt\nplt.bar(['x'], [2]); plt.show()")).results[0]
    assert.deepEqual(chart.elements, [{ label: 'x', group: 'Group 0', value: 2 }])
    assert.ok(png)
    const context = await box.createCodeContext()
    assert.equal((await box.runCode('pd', { context })).error.name, 'NameError')
    await box.removeCodeContext(context)
  },
  async files() {
    await box.files.write([{ path: 'a/"one".txt', data: 'one' }, { path: '/tmp/two.txt', data: 'two' }])
    assert.deepEqual((await box.files.list('a')).map((one) => [one.name, one.size]), [['"one".txt', 3]])
    assert.equal(await (await fetch(await box.downloadUrl('/tmp/two.txt'))).text(), 'two')
    await assert.rejects(box.files.read('absent'), FileNotFoundError)
    let hear
    const heard = new Promise((resolve) => (hear = resolve))
    const watch = await box.files.watchDir('a', hear)
    await box.files.write('a/new.txt', 'new', { gzip: true })
    assert.equal((await heard).name, 'new.txt')
    await watch.stop()
  },
  async commands() {
    await assert.rejects(box.commands.run('exit 3'), (error) => error instanceof CommandExitError && error.exitCode === 3)
    await assert.rejects(box.commands.run('sleep 100', { timeoutMs: 300 }), TimeoutError)
    let shown = ''
    const terminal = await box.pty.create({ cols: 91, rows: 20, onData: (data) => (shown += Buffer.from(data)) })
    await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
    await terminal.wait()
    assert.match(shown, /20 91/)
  },
  async lifecycle() {
    assert.deepEqual((await Sandbox.list({ query: { metadata: mark } }).nextItems()).map((one) => one.sandboxId), [box.sandboxId])
    assert.equal(await box.pause(), true)
    assert.equal(await box.isRunning(), false)
    const again = await Sandbox.connect(box.sandboxId)
    assert.equal(await again.files.read('a/new.txt'), 'new')
    assert.ok((await again.getMetrics()).at(-1).memUsed > 0)
    await again.kill()
    assert.equal(await box.isRunning(), false)
  },
}
for (const [name, step] of Object.entries(steps)) {
  await step()
  console.log(name)
}
process.exit(0)

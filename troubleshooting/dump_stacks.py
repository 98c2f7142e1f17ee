import faulthandler
import signal

faulthandler.register(signal.SIGUSR2)  # print every thread's stack, and carry on
